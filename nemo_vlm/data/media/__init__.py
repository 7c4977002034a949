"""Images and videos: finding their files, reading their headers, and decoding them."""
