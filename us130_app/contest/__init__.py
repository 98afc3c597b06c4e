"""Teams' saved runs, ranked on patients that none of them has seen."""
