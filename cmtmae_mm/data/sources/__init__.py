"""Where images are: folders, lists of paths and tar shards, which all become `ImageFiles`."""
