"""Pure judgement: who is at fault, reference values and log causes."""
