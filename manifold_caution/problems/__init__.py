"""What a user gave: variables, a cost and constraints, as functions of one flat vector."""
