"""Takes a request's images from their URLs to the inputs of the vision tower, and to tokens in the prompt."""
