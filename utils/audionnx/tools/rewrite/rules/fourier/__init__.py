"""Rules for Fourier transforms, complex numbers and overlap-add. See notebooks 14 and 15."""
