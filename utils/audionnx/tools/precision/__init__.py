"""`shrink`: float16 or int8, with the fewest nodes left in float32. See notebook 20."""
