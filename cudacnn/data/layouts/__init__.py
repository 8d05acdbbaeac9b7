"""Works out how a data set is laid out on disk, and lists its images, labels and splits."""
