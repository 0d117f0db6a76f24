"""Uses of a model and its optimizer whose outcome must not depend on where the tables are."""

import copy

import pytest
import torch

import hashbag as hb
from tests.devices.support import batches, fit, let_prefetching_catch_up, state
from tests.support import ids, randn


def plain_loop(model, sparse):
    return fit(model, sparse, batches(4))


def ids_on_the_device(model, sparse):
    return fit(model, sparse, [each.to(model.tables.device) for each in batches(3)])


def prefetching(model, sparse):
    losses = fit(model, sparse, hb.prefetch(model, batches(6), device=model.tables.device))
    return losses + fit(model, sparse, batches(1))


def edits_between_prefetched_batches(model, sparse):
    seen = []
    for number, features in enumerate(hb.prefetch(model, batches(5))):
        let_prefetching_catch_up(model)
        seen += fit(model, sparse, [features])
        let_prefetching_catch_up(model)
        for name in "abc":
            table = model.tables.table(name)
            seen.append(table.read(torch.arange(30).to(model.tables.device)))
            table.write(torch.arange(number, 30, 6)[:4], randn(4, seen[-1].shape[1]))
            table.erase(ids(number + 10))
    return seen


def accumulating_and_clipping(model, sparse):
    norms = []
    for number, features in enumerate(hb.prefetch(model, batches(5))):
        model(features).backward()
        if number % 2:
            norms.append(hb.optim.clip_grad_norm_(model, 0.5))
            sparse.step()
            model.zero_grad()
    sparse.step()  # on a gradient that has outlived the loop
    return norms


def dropped_gradients(model, sparse):
    drops = [model.zero_grad, sparse.zero_grad, lambda: model.zero_grad(set_to_none=False)]
    for features, drop in zip(batches(3), drops, strict=True):
        model(features).backward()
        drop()
        fit(model, sparse, batches(1, first=7))


def torchs_clipping_is_refused(model, sparse):
    model(*batches(1)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="clip_grad_norm_"):
        sparse.step()


def scaling_with_an_overflow(model, sparse):
    device = model.tables.device
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
    for features, factor in zip(batches(3), (1, float("inf"), 1), strict=True):
        scaler.scale(model(features) * factor).backward()
        scaler.step(sparse)
        scaler.update()
        model.zero_grad()
    assert scaler.get_scale() == 4


def freezing_and_eval(model, sparse):
    fit(model, sparse, batches(1))
    model(*batches(1, first=1)).backward()
    for name in "ab":
        model.tables.table(name).requires_grad_(False)
    sparse.step()
    losses = fit(model, sparse, batches(2, first=2))
    with torch.inference_mode():
        return [*losses, model.eval()(*batches(1, vocabulary=60)).cpu()]


def unpooled(model, sparse):
    device, seen = model.tables.device, []
    first, second, third = batches(3)
    uncounted = hb.KeyedJaggedTensor(
        third.keys(), third.values().to(device), offsets=third.offsets().to(device)
    )
    for features in (first, second.to(device), uncounted):
        outputs = model.tables.unpooled(features)
        assert {(each.values().device, each.lengths().device) for each in outputs.values()} == {
            (device, device)
        }
        seen += [
            (name, out.values().detach().cpu().clone(), out.lengths().cpu()) for name, out in outputs.items()
        ]
        sum(outputs[name].values().add_(1).square().sum() for name in "adc").backward()
        sparse.step()
    return seen


def empty_batches(model, sparse):
    no_ids = hb.KeyedJaggedTensor(list("abcd"), ids(), lengths=torch.zeros(8, dtype=torch.int32))
    for features in (no_ids, *batches(1, samples=0), *batches(1)):
        model.tables(features).values().sum().backward()
        sparse.step()


def copies_and_state_dicts(model, sparse):
    fit(model, sparse, batches(2))
    saved = state(model, sparse)
    twin, its_sparse = copy.deepcopy((model, sparse))
    assert twin.tables.device == model.tables.device
    losses = fit(twin, its_sparse, batches(2, first=2)) + fit(model, sparse, batches(1, first=5))
    model.load_state_dict(saved[0])
    sparse.load_state_dict(saved[1])
    return losses + fit(model, sparse, batches(2, first=2)), state(twin, its_sparse)


def moving_back_and_forth(model, sparse):
    device, losses = model.tables.device, []
    for number, where in enumerate(("cpu", device, "cpu", device)):
        losses += fit(model.to(where), sparse, batches(2, first=number))
        assert {p.device for p in model.float().parameters()} == {torch.device(where)}
    return losses


ALL = [
    plain_loop,
    ids_on_the_device,
    prefetching,
    edits_between_prefetched_batches,
    accumulating_and_clipping,
    dropped_gradients,
    torchs_clipping_is_refused,
    scaling_with_an_overflow,
    freezing_and_eval,
    unpooled,
    empty_batches,
    copies_and_state_dicts,
    moving_back_and_forth,
]


def per_id_weights(device, **options):
    """The outputs, the weights' gradients and the rows of a weighted collection."""
    tables = hb.EmbeddingBagCollection(
        [hb.EmbeddingBagConfig(name=name, embedding_dim=5, **options.get(name, {})) for name in "abc"],
        is_weighted=True,
        device=device,
    )
    sparse, seen = hb.optim.SGD(tables, lr=0.1), []
    for features, where in zip(batches(2), ("cpu", device), strict=True):
        weights = randn(len(features.values())).to(where).requires_grad_()
        given = hb.KeyedJaggedTensor(features.keys(), features.values(), weights, features.lengths())
        pooled = tables(given).values()
        (pooled - 1).square().sum().backward()
        sparse.step()
        seen += [pooled.detach().cpu(), weights.grad.cpu()]
    return seen, state(tables)
