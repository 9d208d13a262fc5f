"""`ampteach verify`: it measures the claims over several seeds, and writes and reads records."""
