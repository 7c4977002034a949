"""How each family cuts images and videos into vision inputs, and writes them into the text."""
