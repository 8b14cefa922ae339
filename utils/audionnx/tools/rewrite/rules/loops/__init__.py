"""Rules for Loop and the Sequence operators. See notebook 12."""
