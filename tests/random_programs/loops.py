"""The templates of loops over a size. `{along}` is one axis of `{t}` throughout a statement.

A `{header}` begins a loop with an index and a row, and a `{chunks}` one with an index and a part of several rows.
"""

from .templates import blocks, rows

# Each statement has its own variables of these names.
VARIABLES = ("i", "j", "row", "state", "items", "count", "helper")

HEADERS = blocks("""
for {i} in range({t}.shape[{along}]):
    {row} = {t}.select({along}, {i})

for {i} in range({small}, {t}.size({along}), {stride}):
    {row} = {t}.select({along}, {i})

for {i} in reversed(range({t}.shape[{along}])):
    {row} = {t}.movedim({along}, 0)[{i}]

for {i} in range({t}.shape[{along}] - 1, {small} - 1, -{stride}):
    {row} = {t}.select({along}, {i})

for {i} in range({size}):
    {row} = {t}.select({along}, {i} - {small})

for {i}, {row} in enumerate({t}.unbind({along})):

for {i}, {row} in enumerate({t}.movedim({along}, 0), {small}):

for {i}, {row} in zip(range({dim}), {t}.unbind({along})[{small}:]):

for {i}, ({row}, _) in enumerate(zip({t}.unbind({along}), {u})):
""")

CHUNKS = blocks("""
for {i} in range(0, {t}.shape[{along}], {k}):
    {row} = {t}.movedim({along}, 0)[{i} : {i} + {k}].movedim(0, {along})

for {i} in range(0, {t}.shape[{along}], 3):
    {row} = {t}.narrow({along}, {i}, min(3, {t}.shape[{along}] - {i}))

for {i}, {row} in enumerate({t}.split({stride}, {along})):

for {i}, {row} in enumerate(reversed({t}.split({k}, dim={along}))):

for {i}, {row} in enumerate({t}.chunk({k}, {along})):
""")

# What a round makes of its row.
STEPS = rows("""
    {row}
    {row}.tanh()
    {row} * {i}
    {row} / ({i} + 1)
    {row} + {table}[{i}]
    {row} + {table}[torch.arange({i}, {i} + 2)].sum()
    {row} + {u}.sum(0).flatten()[{i}]
    {row} * {u}[: {i} + 1].sum()
    {row} * {weight}
    {row}.flatten()
    {row}.unsqueeze(-1)
    {row} * (2 if {i} == 0 else 1)
""")

CHOICES = dict(
    header=HEADERS,
    chunks=CHUNKS,
    made=STEPS,
    stride=["1", "2", "3"],
    # Most lie past the sizes at which a trace is audited, so that only the proof can notice them.
    far=["2", "3", "7", "60", "60", "61", "66"],
    # What a trap does once it springs.
    spring=["raise ValueError", "break", "return [x]", "{new} = {t}[None]"],
)

LOOPS = blocks("""
{items} = []
{header}
    {items}.append({made})
{new} = torch.stack({items}, {index} % 2)

{items} = []
{chunks}
    {items}.append({made})
{new} = torch.cat({items}, {along})

{items} = []
{chunks}
    {items}.insert(0, {made})
{new} = torch.cat({items}, {along}) + {items}[{index}].sum()

{items} = []
{chunks}
    {items} += [{row}, {row} * 2]
{new} = torch.stack({items}[::-1])

{state}, {items} = None, []
{header}
    {state} = {row} if {state} is None else ({state} + {made}).tanh()
    {items}.append({state})
{new} = torch.stack({items}) + {items}[{index}]

{new} = {t}.new_zeros(())
{header}
    {new} = {new} * 0.5 + {made}

{new} = {t}.new_zeros(())
{chunks}
    {new} += {row}.sum()

{new} = torch.zeros_like({t})
{header}
    {new}.movedim({along}, 0)[{i}] = {made}

{new}, {count} = torch.zeros_like({t}), 0
{chunks}
    {new}.narrow({along}, {count}, {row}.shape[{along}]).copy_({row})
    {count} += {row}.shape[{along}]

{new} = {t}.detach().narrow({along}, 0, {small})
{chunks}
    {new} = torch.cat([{new}, {row}.detach()], {along})

{items} = [{t}.select({along}, 0)]
{header}
    {items}.append({items}[-1] + {row})
{new} = torch.stack([{state} * 2 for {state} in {items}[{small}:]])

{items} = []
{header}
    {items}.append({row})
    {state} = torch.stack({items}).mean(0)
{new} = {state}.new_ones(len({items}), 2)

{items} = []
{header}
    for {j} in range({dim}):
        {items}.append({row}.sum() * {j})
{new} = torch.stack({items})

{new} = torch.stack([{row} * 2 for {row} in {t}])

{new} = torch.cat([{row}.softmax({along}) for {row} in {t}.split({k}, {along})], {along})

{new} = sum({row}.sum({along}) * {state}.mean() for {row}, {state} in zip({t}.split({k}, {along}), {u}))

{new} = torch.stack(list({t}.select({along}, {i}) for {i} in range({size})), -1)

{new} = torch.stack({t}.unbind({along})[{slice}])

{state} = {t} * {weight}
{new} = sum({row}.tanh().sum() for {row} in {state}.split({k}, {along}))
{new}.backward(retain_graph=True)

{header}
    {row}.detach().mul_(0.5)
""")

TRAPS = blocks("""
{new}, {count} = {t}, 0
{header}
    {count} += 1
    if {count} == {far}:
        {spring}

{new}, {count} = {t}, 1
{header}
    {count} = {count} * 2 + 1
assert {count} < 2**{far}

{new}, {count} = {t}, 0.0
{chunks}
    {count} += 1.0
    if {count} * 3 > {far}:
        {spring}

{new}, {count} = {t}, 0
{header}
    {count} += {stride}
{new} = {t}.new_zeros({far} - {count})

{new} = {t}
{header}
    if {i} == {far}:
        {spring}

{new} = {t}
{header}
    if {i} % {far} == 1:
        {new} = {t}[None]

{new} = {t}
{header}
    {counter} += 1
    if {counter} > {far}:
        {spring}

{new}, {state} = {t}, dict(seen=[0])
{header}
    {state}["seen"][0] += 1
    if {state}["seen"][0] == {far}:
        {spring}

def {helper}(step):
    global calls
    calls = calls + step if step else 0
    return calls
{new} = {t} * (1 + {helper}(0))
{header}
    if {helper}(1) == {far}:
        {spring}

def {helper}(count=0):
    def following():
        nonlocal count
        count += 1
        return count
    return following
{new}, {state} = {t}, {helper}()
{header}
    if {state}() == {far}:
        {spring}

{new}, {state} = {t}, itertools.count()
{header}
    if next({state}) == {far}:
        {spring}

{new}, {state} = {t}, iter(range({far}))
{header}
    if next({state}, None) is None:
        {spring}

{new}, {items} = {t}, []
{header}
    {items}.append({row})
    if len({items}) == {far}:
        {spring}

{items} = []
{header}
    {items}.append({row})
{new} = torch.stack({items}[:{far}]) if len({items}) != {far} else {t}

{items} = []
{header}
    {items}.append({row})
    {items} = {items}[-{far}:]
{new} = torch.stack({items})

{items} = []
{header}
    {items}.append({row})
    if len({items}) > {far}:
        {items}.pop(0)
{new} = torch.stack({items})

{items} = range({dim} + {far})
{header}
    {items} = {items}[2:]
{new} = {t} if {items} else {t}[None]

{items} = ()
{header}
    {items} += ({row},)
{new} = torch.stack({items})

{header}
    {history}.append({row}.detach())
{new} = torch.stack({history})

{new}, {count} = {t}, torch.zeros((), dtype=torch.long)
{header}
    {count} += 1
{new} = torch.zeros({far})[{count}]

{new}, {count} = {t}, torch.zeros(1)
{header}
    {count} = {count} + 1
    if {count}.tolist()[0] == {far}:
        {spring}

{items} = [torch.full((1,), {i}) for {i} in range({dim})]
{new} = torch.zeros({far})[torch.cat({items}).flip(0)[1:]]

{new} = torch.zeros({far})
{header}
    {new} = {new}[1:]
{new} = {new}[0]

{new} = {t}
{header}
    try:
        torch.zeros({far})[{i}]
    except IndexError:
        {spring}

{new} = {t}
{header}
    {row} + {table}[{i}]
    if {i} == {dim} - 70:
        break

{new} = {t}
{header}
    torch.zeros(abs({i} - {far}) - 1)

{new} = {t}
{header}
    if {row}.sum() > {threshold}:
        {spring}

{new} = {t}
{header}
    if {i} >= {small}:
        {new} = {made}
        break

def {helper}():
    for number, part in enumerate({t}):
        if number == {far}:
            return
        yield part
{new} = torch.stack([{row} for {row} in {helper}()])

{new} = torch.stack(list(itertools.islice(({row} for {row} in {t}), {far})))

{items} = set()
{header}
    {items}.add({i} // {far})
{new} = {t}.new_zeros(len({items}))

{new} = {t}
{header}
    for {j} in range({i}):
        assert {j} < {far}
""")
