"""Trust regions and the certificate of success: plain functions that take a batch in lockstep."""
