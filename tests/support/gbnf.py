"""Random grammars, written as GBNF, and their strings by the definition of a grammar."""

ALPHABET = "ab\n]éЖЯ"
"""Among them are characters that need escapes, and two that share a first byte in UTF-8."""
_NAMES = ["root", "start", "a-b", "a_b", "aB", "9"]
_COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0}": (0, 0), "{2,}": (2, 9)}
_COUNTS |= {"{0,2}": (0, 2), "{ 1 , 3 }": (1, 3)}


def random_grammar(random):
    """The text, and the rules as trees of tuples."""
    names = _NAMES[: random.randint(1, len(_NAMES))]
    letters = random.sample(ALPHABET, random.randint(2, 4))

    def written(letter):
        forms = [f"\\u{ord(letter):04x}", f"\\U{ord(letter):08X}"]
        forms += [f"\\x{ord(letter):02x}"] if letter < "Ā" else []
        return random.choice([*forms, {"\n": "\\n", "]": "\\]"}.get(letter, letter)])

    def expression(depth, usable):
        kind = random.choice(
            ["text", "text", "class", "name", "name"] + depth * ["group", "repeat"]
        )
        if kind == "name" and usable:
            name = random.choice(usable)
            return name, ("name", name)
        if kind == "class":
            low, high = sorted(random.choices(letters, k=2))
            extra, negated = random.choice(letters), random.random() < 0.25
            held = {c for c in ALPHABET if (low <= c <= high or c == extra) != negated}
            text = f"[{'^' * negated}{written(low)}-{written(high)}{written(extra)}]"
            return (
                (".", ("any", set(ALPHABET))) if random.random() < 0.15 else (text, ("any", held))
            )
        if kind == "group":
            text, tree = alternatives(depth - 1, usable)
            return f'( # not a | rule ::= "\n {text})', tree
        if kind == "repeat":
            (text, tree), count = expression(depth - 1, usable), random.choice(list(_COUNTS))
            return f"({text}){count}" if tree[0] == "repeat" else text + count, (
                "repeat",
                tree,
                count,
            )
        word = "".join(random.choices(letters, k=random.choice([0, 1, 1, 1, 2, 2, 3])))
        return f'"{"".join(map(written, word))}"', ("any", {word})

    def alternatives(depth, usable):
        options = [
            [expression(depth, usable) for _ in range(random.choice([1, 1, 2, 2, 3]))]
            for _ in range(random.randint(1, 3))
        ]
        options = [[], *options] if random.random() < 0.1 else options
        text = " | ".join(" ".join(text for text, _ in option) for option in options)
        return text, ("choice", [[tree for _, tree in option] for option in options])

    lines, rules = [], {}
    for index, name in enumerate(names):
        recursive = random.random() < (0.2 if index else 0.7)
        text, rules[name] = alternatives(2, names if recursive else names[index + 1 :])
        lines.append(f"{name} ::= {text}")
    random.shuffle(lines)
    return "# start: a comment\n" + random.choice(["\n", "\r\n", " # end\n\n"]).join(lines), rules


def language(rules, longest):
    """Every string of `root` over the alphabet, up to a length: the rules' least fixed point."""
    known = {name: set() for name in rules}

    def joined(heads, tails):
        fitting = [[tail for tail in tails if len(tail) <= room] for room in range(longest + 1)]
        return {head + tail for head in heads for tail in fitting[longest - len(head)]}

    def strings(tree):
        match tree:
            case "any", words:
                return words
            case "name", name:
                return known[name]
            case "repeat", item, count:
                (least, most), once, found, power = _COUNTS[count], strings(item), set(), {""}
                for times in range(min(most, longest) + 1):
                    found |= power if times >= least else set()
                    power = joined(power, once)
                return found
        found = set()
        for option in tree[1]:
            heads = {""}
            for item in option:
                heads = joined(heads, strings(item))
            found |= heads
        return found

    while (grown := {name: strings(tree) for name, tree in rules.items()}) != known:
        known = grown
    return known["root"]
