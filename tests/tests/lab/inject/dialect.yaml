# The corners of YAML in which readers differ.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dialect
spec:
  template:
    spec:
      containers:
      - name: web
        command: [
          serve, "--a=b: c", '#d', -e
      ]
unknown:
  numbers: [0644, 0o17, 0x1F, 0b11, -0b11, 1_000, 1e3, 1E+3, 08, .5, 1., +7, -0, 1.10, 6.02e23]
  big: [9007199254740993, 9223372036854775807, -9223372036854775808]
  words: [on, Off, y, N, yes, TRUE, oN, ~, Null, nULL, 1:30, 2001-01-01, 2001-01-01T00:00:00Z, 1.2.3, 1e999, =, 0x, _1, +inf]
  quoted: ["on", "yes", "y", "1e3", "0644", "1_000", "null", "", " a ", "~", "<<", "-", "- a", "a:", "a #b", "---", "*a", "it's \"so\""]
  tagged: [!!str 5, !!int "5", !!float 5, !!binary aGk=]
  escapes: ["\t", "\e[0m", "\u0085", "\u2028", "\u00a0", "\ufeff", "\x7f", "é😀", "a\r\nb", "a\n\n", "\na", " a\nb", "a \n\tb\n"]
  keys: {on: 1, 0x10: 2, 1.5: 3, twice: 4, twice: 5, "": 6}
  base: &base {a: 1, b: 1}
  more: &more {a: 2, c: 2}
  merged: {<<: [*base, *more], b: 3}
  mergedLast: {a: 0, <<: *base}
  literal: |
    one

      two
    ---
  folded: >-
    one
    two
  kept: |+
    one

  continued: "one
  two"
  empty: [{}, [], [[]], null]
