"""Starting, joining and watching ranks."""
