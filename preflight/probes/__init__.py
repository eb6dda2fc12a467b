"""Active work, each piece in a child process that can be killed."""
