"""The `finetune` recipe beside what a timm user would write."""
