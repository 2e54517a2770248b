from nbtrain.widgets.view_model import Thinned


def test_a_thinned_curve_stays_small_and_true():
    curve = Thinned()
    for step in range(100_000):
        curve.add(step, step / 1000)
    points = curve.points()
    assert 150 <= len(points) <= 300
    assert points[-1][0] == 99_999
    assert all(abs(value - step / 1000) < 0.3 for step, value in points)
