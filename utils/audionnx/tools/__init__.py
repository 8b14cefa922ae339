"""One package for each verb. Only `repair`, `diagnose` and `export` use other tools."""
