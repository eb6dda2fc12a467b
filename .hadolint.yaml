failure-threshold: style
