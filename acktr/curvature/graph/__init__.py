"""Finding the layers in a traced objective."""
