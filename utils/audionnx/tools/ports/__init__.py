"""What a port in another language needs: an inventory, vectors and a checker. Notebook 22."""
