"""The command line. Its modules import heavy libraries only inside the commands that need them."""
