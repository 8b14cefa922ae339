"""Turn an offline model into one that takes a chunk a call. See notebook 08."""
