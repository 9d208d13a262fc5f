"""fp32 as the witness: run the same operators again from unrounded inputs, and see where they part.

`tape` holds the calls, `shadows` repeats them in fp32, `witness` compares the two, and `causes`
puts that into words. `recall` and `lanes` serve `watch` alone.
"""
