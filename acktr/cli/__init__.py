"""The command line. Nothing here imports TensorFlow until a command needs it."""
