"""`cmtmae doctor`: checks of the installation, and a rehearsal of a config."""
