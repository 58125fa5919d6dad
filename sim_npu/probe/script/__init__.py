"""The source of the script that `sim-npu probe` writes, which `assembly` joins into one file.

So these modules share one namespace, import from each other only by `from ... import NAME`, and
keep to Python 3.8. They reach anything outside the standard library only while a question is asked.
"""
