import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import Model, data, line_of, loader
from tests.labels.cases import model, stopped, with_label, worst

# Each takes scores of shape (8, 4) and 8 indices.
OPS = {
    "embedding": lambda z, i: F.embedding(i, z.T),
    "embedding_bag": lambda z, i: F.embedding_bag(i[:, None], z.T),
    "gather": lambda z, i: z.gather(1, i[:, None]),
    "gather by keyword": lambda z, i: torch.gather(z, dim=-1, index=i[:, None]),
    "scatter": lambda z, i: z.scatter(1, i[:, None], 1.0),
    "scatter_add_": lambda z, i: torch.zeros_like(z).scatter_add_(1, i[:, None], z[:, :1]),
    "index_select": lambda z, i: z.index_select(1, i),
    "index_add": lambda z, i: z.T.index_add(0, i, z @ z.T),
    "index_fill": lambda z, i: z.index_fill(1, i, 0.0),
    "index_put": lambda z, i: z.T.index_put((i,), z[0, 0]),
    "take": lambda z, i: z[0].take(i),
    "one_hot": lambda z, i: F.one_hot(i, 4) * z,
    "indexing": lambda z, i: z[torch.arange(8, device=z.device), i],
    "ellipsis": lambda z, i: z[None, ..., i],
}


LOSSES = {
    "cross_entropy": lambda z, i: F.cross_entropy(z, i),
    "ignoring": lambda z, i: F.cross_entropy(z, i, ignore_index=-2, label_smoothing=0.1),
    "nll_loss": lambda z, i: F.nll_loss(z.log_softmax(1), i, ignore_index=5),
    "multi_margin_loss": lambda z, i: F.multi_margin_loss(z, i),
    "take_along_dim": lambda z, i: z.take_along_dim(i[:, None], 1),
    "after a mask": lambda z, i: z[None][torch.tensor([True]), :, i[:1]],
    "bce": lambda z, i: F.binary_cross_entropy(i / 3, z[:, 0].sigmoid()),
    "bce target": lambda z, i: F.binary_cross_entropy(z[:, 0].sigmoid(), i / 3),
    "bernoulli": lambda z, i: torch.bernoulli(i / 3),
    "multinomial": lambda z, i: i.float().multinomial(1),
}


@pytest.mark.parametrize("name", OPS)
def test_each_operation(name):
    model = Model(lambda self, batch: OPS[name](self.net(batch[0]), batch[1]).mean())
    x, y = data()
    y[45] = 4
    finding = stopped(model, loader(x, y))
    assert (finding.code, finding.samples, finding.evidence["size"]) == ("index-out-of-range", [45], 4)
    assert finding.location.line == OPS[name].__code__.co_firstlineno


def language_model(positions):
    def step(self, batch):
        (ids,) = batch
        return (self.net(ids) + positions(self, ids.shape[1])).mean()

    return Model(step, nn.Embedding(20, 4), positions=nn.Embedding(30, 4))


@pytest.mark.parametrize(
    "positions", [lambda self, n: self.positions(torch.arange(n)), lambda self, n: self.positions.weight[:n]]
)
def test_a_sequence_longer_than_the_position_table_after_ever_longer_ones(positions):
    batches = [[torch.randint(20, (2, length))] for length in range(2, 40)]
    finding = stopped(language_model(positions), torch.utils.data.DataLoader(batches, batch_size=None))
    assert (finding.code, finding.module, finding.batch_idx) == ("index-out-of-range", "positions", 29)
    assert "max_length=30" in finding.fix


def test_ignored_labels_fed_as_input():
    ids = torch.randint(20, (64, 5))
    ids[19, 4] = -100
    finding = stopped(language_model(lambda self, n: 0), loader(ids))
    assert (finding.module, finding.samples) == ("net", [19])
    assert "labels are being fed as input" in str(finding)


def test_each_column_has_its_own_table():
    columns = torch.stack([torch.arange(256) % 3, torch.arange(256) % 10], 1)
    columns[200, 0] = 5

    def step(self, batch):
        return self.net(batch[0][:, 0]).mean() + self.other(batch[0][:, 1]).mean()

    finding = stopped(Model(step, nn.Embedding(3, 2), other=nn.Embedding(10, 2)), loader(columns))
    assert (finding.module, finding.samples) == ("net", [200])


def test_an_edge_to_a_missing_node_in_a_graph_smaller_than_those_before():
    sizes = [50, 40, *range(10, 40)]
    graphs = [{"x": torch.randn(n, 8), "edge_index": torch.randint(n, (2, 12))} for n in sizes]
    graphs[20]["edge_index"][1, 3] = sizes[20]
    model = Model(lambda self, graph: self.net(graph["x"])[graph["edge_index"][1]].mean())
    finding = stopped(model, torch.utils.data.DataLoader(graphs, batch_size=None))
    assert finding.samples == [20]


def test_a_one_hot_target_made_by_hand_is_explained_as_labels():
    def loss(z, y):
        return F.cross_entropy(z, torch.full((len(y), 4), 0.0).scatter_(1, y[:, None], 1.0))

    finding = stopped(model(loss), loader(*with_label(255, at=45, count=48)))
    assert finding.samples == [45]
    assert "ignore_index=255" in finding.fix


def test_a_tied_table_is_named_although_the_head_comes_first():
    head, table = nn.Linear(8, 4), nn.Embedding(4, 8)
    head.weight = table.weight
    tied = Model(lambda self, batch: self.net(self.table(batch[1])).mean(), head, table=table)
    assert stopped(tied, loader(*with_label(4, at=45, count=48))).module == "table"


def test_positions_counted_from_a_padding_mask_name_the_long_sample():
    def step(self, batch):
        mask = batch["attention_mask"]
        return self.net(self.types.expand(len(mask), -1).gather(1, mask.cumsum(1) * mask + 1)).mean()

    lengths = [9 if index == 6 else 3 for index in range(16)]
    samples = [{"attention_mask": (torch.arange(10) < length).long()} for length in lengths]
    encoder = Model(step, nn.Embedding(2, 4), types=torch.zeros(1, 8, dtype=torch.long))
    finding = stopped(encoder, DataLoader(samples, batch_size=4))
    assert finding.samples == [6]
    assert "length 9" in finding.message
    assert "max_length=6" in finding.fix


def test_ids_that_count_up_are_not_positions():
    lookup = Model(lambda self, batch: self.net(batch[0]).mean(), nn.Embedding(6, 2))
    assert "max_length" not in stopped(lookup, loader(torch.arange(8))).fix


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("node", [90, -90])
def test_a_bad_edge_among_joined_graphs(batch_size, node):
    def join(graphs):
        starts = torch.arange(len(graphs) + 1) * 3
        return {
            "x": torch.randn(3 * len(graphs), 8),
            "edge_index": torch.cat([edges + start for edges, start in zip(graphs, starts, strict=False)], 1),
            "batch": torch.arange(len(graphs)).repeat_interleave(3),
            "ptr": starts,
        }

    graphs = [torch.randint(3, (2, 5)) for _ in range(8)]
    graphs[7][0, 2] = node
    gather = Model(lambda self, batch: self.net(batch["x"])[batch["edge_index"][0]].mean())
    assert stopped(gather, DataLoader(graphs, batch_size, collate_fn=join)).samples == [7]


@pytest.mark.parametrize(("field", "fix"), [("token_type_ids", "below 2"), ("position_ids", "below 6")])
def test_only_a_vocabulary_is_to_be_resized(field, fix):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = BertModel(BertConfig(vocab_size=9, max_position_embeddings=6, **sizes))
    model = Model(lambda self, b: self.net(b[0], **{"token_type_ids": 0 * b[0], field: b[0]})[0].mean(), bert)
    assert fix in stopped(model, loader(torch.full((8, 1), 6))).fix


def last_above_the_least(self, batch):
    scores = self.net(batch[0])
    count = (scores > scores.amin(1, keepdim=True)).sum(1, keepdim=True)
    return scores.gather(1, count - 1).mean()


@pytest.mark.parametrize("sample", [2, 61])  # in a step that is probed, and in one that is not
def test_a_nan_in_the_batch_behind_an_index(sample):
    x, y = data(64)
    x[sample, 1] = torch.nan
    finding = worst(Model(last_above_the_least), x, y)
    assert (finding.code, finding.samples) == ("nonfinite-input", [sample])
    assert any("the indices of gather" in note for note in finding.notes)


def test_a_nan_that_the_step_makes_and_casts():
    def step(self, batch):
        distance = batch[0][:, 0].log()
        return self.net(distance.long().clamp(max=3)).mean()

    finding = worst(Model(step, nn.Embedding(4, 2)), -data(16)[0].abs())
    assert (finding.code, line_of(finding)) == ("nonfinite-forward", "distance = batch[0][:, 0].log()")


def test_a_nan_that_only_selects_is_not_blamed():
    def step(self, batch):
        known = batch[2] > 0
        return F.cross_entropy(self.net(batch[0])[known], (2 * batch[1])[known])

    (x, y), weight = data(16), torch.ones(16)
    weight[0] = torch.nan
    assert worst(Model(step), x, y, weight).code == "label-out-of-range"


def test_ids_that_are_generated_from_too_many_scores():
    model = Model(lambda self, batch: self.net(self.net(batch[0]).argmax(-1)).mean(), nn.Embedding(4, 64))
    assert worst(model, torch.arange(16) % 4).fix == "keep the indices in 0..3"


def test_a_category_id_draws_no_advice_about_tokens():
    finding = stopped(
        Model(lambda self, batch: self.net(batch[0]).mean(), nn.Embedding(5, 2)), loader(torch.arange(64) % 6 * 10)
    )
    assert "token" not in " ".join([finding.fix, *finding.notes])
    assert "int(ids.max()) + 1" in finding.fix


def test_a_sample_whose_own_tensor_is_too_short():
    samples = [{"labels": torch.zeros(1 if index == 5 else 3)} for index in range(8)]

    def step(self, batch):
        return sum(sample["labels"][torch.arange(3)].sum() for sample in batch) + self.net[0].weight.sum()

    assert stopped(Model(step), DataLoader(samples, 4, collate_fn=list)).samples == [5]
