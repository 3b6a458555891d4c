"""One file to frames and back: containers, pictures, colour and time."""
