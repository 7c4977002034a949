"""How each family cuts images and videos into views, and writes them into the text."""
