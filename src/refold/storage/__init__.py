"""Where bytes come from: files and folders, local or not."""
