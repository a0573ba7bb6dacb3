"""Jobs at their home: life cycle, input, merged output and the store."""
