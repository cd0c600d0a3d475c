"""The parts of Atlas that its optimizer and its solver share."""
