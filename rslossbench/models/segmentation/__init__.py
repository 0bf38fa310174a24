"""Networks that predict a class for each pixel of their input."""
