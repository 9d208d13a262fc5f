"""From the lines that compute in 16 bits to the smallest edit that cures."""
