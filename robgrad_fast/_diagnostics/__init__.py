"""`rf.diagnose`: `measure` runs the model, `report` shows the result, and `advice` reads it."""
