"""The story of a job: detect, read, change the model, write."""
