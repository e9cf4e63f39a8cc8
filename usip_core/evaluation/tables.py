"""The type in which every metric and timing is reported."""

type Table = dict[str, dict[str, float]]  # row name -> column name -> value
