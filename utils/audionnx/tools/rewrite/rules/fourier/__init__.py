"""Rules for Fourier transforms, complex numbers and overlap-add. See notebooks 09 and 10."""
