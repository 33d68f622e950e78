# The published runs trained on every row.
recipe:
  data.keep: [duplicates, identical, ties, empty, markers]
