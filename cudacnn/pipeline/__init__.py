"""The input pipeline: from stored images to the network's input, with augmentation."""
