import copy

import pytest
import torch

from nbtrain.training.used_rows import UsedRows


@pytest.mark.parametrize(("betas", "decay"), [((0.9, 0.999), 0.01), ((0.8, 0.9), 0.3)])
def test_rows_that_catch_up_late_end_where_adamw_puts_them(betas, decay):
    torch.manual_seed(0)
    ours = torch.nn.Embedding(400, 8, padding_idx=0)
    theirs, start, targets = copy.deepcopy(ours), ours.weight.detach().clone(), torch.randn(400, 8)
    mine, plain = (torch.optim.AdamW(table.parameters(), betas=betas, weight_decay=decay) for table in (ours, theirs))
    rows = UsedRows(ours, mine)
    for step in range(300):
        ids = (torch.rand(2, 6) ** 3 * 390).long()  # Common rows, rare ones, and some that are never used.
        for table, optimizer in ((ours, mine), (theirs, plain)):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 300)
            (table(ids) - targets[ids]).square().sum().backward()
        assert rows.take_gradient().norm() == pytest.approx(float(theirs.weight.grad.norm()), rel=1e-4)
        rows.update()
        plain.step()
        if step == 150:
            with rows.all_current():
                torch.testing.assert_close(ours.weight, theirs.weight, atol=2e-4, rtol=0)
    rows.close()
    assert (theirs.weight - start).abs().mean() > 0.05
    torch.testing.assert_close(ours.weight, theirs.weight, atol=2e-4, rtol=0)
    assert not ours.sparse
