"""Putting variables in place of the placeholders of a shell script.

No input is ever written into the script, so a slip in reading it cannot make code of one.
`scanner` knows the shell's quotes and brackets, `commands` what commands do with their words, and
`bindings` the variables, with what each place asks of an input.
"""
