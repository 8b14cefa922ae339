"""Fix a model for a runtime in one call, and save it with a script. See notebook 25."""
