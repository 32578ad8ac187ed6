import pytest
from matplotlib.figure import Figure

from zoo.utils.figures import log_axis, paper_style, save, styles_for


def test_each_label_has_a_style_of_its_own():
    styles = styles_for([f"mixer {number % 40}" for number in range(80)])
    assert len(styles) == len(set(styles.values())) == 40


def test_a_label_that_would_be_broken_maths_is_saved_as_text(tmp_path):
    with paper_style():
        figure = Figure(figsize=(2, 2))
        figure.subplots().set_title(r"$\nothing^$")
    pdf, png = save(figure, tmp_path / "lr=0.1")
    assert (pdf.name, pdf.read_bytes()[:4], png.read_bytes()[1:4]) == ("lr=0.1.pdf", b"%PDF", b"PNG")
    assert b"/Type3" not in pdf.read_bytes()


@pytest.mark.parametrize(("values", "ticks"), [([0.01, 2e4], {"0.01", "10,000"}), ([11, 60], {"20", "50"})])
def test_a_logarithmic_axis_has_plain_numbers(values, ticks):
    with paper_style():
        axes = Figure().subplots()
        axes.plot(values)
        log_axis(axes, "y")
        assert ticks <= {label.get_text() for label in axes.get_yticklabels()}
