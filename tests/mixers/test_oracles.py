"""Each mixer against code that shares nothing with it: a peer, or its equations with dense matrices."""

import math

import numpy as np
import pytest
import scipy.fft
import torch
import torch.nn.functional as F

from tests.helpers import assert_near, assert_near_with_grads, randn
from zoo.mixers import GLA, M2, S4D, Attention, CKConv, Hyena, Mamba, Mamba2, Orchid, Performer, create_mixer

D, L, SEQ_LEN = 8, 22, 16
LAG = torch.arange(L)[:, None] - torch.arange(L)


def check(mixer, equations, tolerance=1e-9):
    mixer = mixer.double()
    with torch.no_grad():  # norms start at 1 and 0, which would hide them
        for parameter in mixer.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    x = randn(2, L, D, requires_grad=True)
    assert_near_with_grads(mixer(x), equations(mixer, x), [x, *mixer.parameters()], tolerance=tolerance)


def short(conv, x, centred=False):
    taps = conv.weight.shape[-1]
    padding = (taps // 2, taps // 2) if centred else (taps - 1, 0)
    return F.conv1d(F.pad(x.mT, padding), conv.weight, conv.bias, groups=conv.groups).mT


def taps_of(module, rates=(3.07, 15.35)):
    n = torch.arange(L, dtype=torch.float64)[:, None]
    t, angles = n / (SEQ_LEN - 1), 2 * math.pi * n * torch.tensor([1e-4, 1], dtype=torch.float64) / SEQ_LEN
    h = torch.cat([t, angles.cos(), -angles.sin()], dim=1)
    for layer in module.hidden:
        h = torch.sin(module.frequency * layer(h))
    return module.out(h) * torch.exp(-t * torch.from_numpy(np.linspace(*rates, D)))  # (L, D)


def long_conv(conv, z, **window):
    matrix = taps_of(conv.past, **window)[LAG.clamp(min=0)] * (LAG >= 0)[..., None]
    if conv.future is not None:
        matrix = matrix + taps_of(conv.future, **window)[(-LAG - 1).clamp(min=0)] * (LAG < 0)[..., None]
    return torch.einsum("ijd,bjd->bid", matrix, z) + conv.skip * z


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("causal", [True, False])
def test_hyena(order, causal):
    def equations(m, x):
        *gates, v = short(m.short_conv, m.in_proj(x)).chunk(order + 1, -1)
        for n, conv in enumerate(m.convs):
            v = long_conv(conv, v if order == 1 else gates[-1 - n] * v)
        return m.out_proj(gates[0] * v)

    check(Hyena(D, SEQ_LEN, order=order, causal=causal), equations)


@pytest.mark.parametrize("causal", [True, False])
def test_m2(causal):
    def equations(m, x):
        x1, x2, v = short(m.short_conv, m.in_proj(x)).chunk(3, -1)
        return m.out_proj(x2 * long_conv(m.conv, x1 * v) + long_conv(m.residual_conv, x))

    check(M2(D, SEQ_LEN, causal=causal), equations)


SIGMAS = {
    "identity": lambda r: r,
    "softshrink": lambda r: (r - 0.5).clamp(min=0),
    "tanh": torch.tanh,
    "softsign": lambda r: r / (1 + r),
    "sigmoid": lambda r: 1 / (1 + torch.exp(-r)),
}
ORCHID_FORMS = [
    *((kind, "identity", placement) for kind in ("type1", "type2") for placement in ("both", "time", "frequency")),
    *(("type2", sigma, "both") for sigma in SIGMAS if sigma != "identity"),
    ("none", "identity", "both"),
]


@pytest.mark.parametrize("transform", ["dct", "dft"])
@pytest.mark.parametrize(("kind", "sigma", "placement"), ORCHID_FORMS)
def test_orchid(transform, kind, sigma, placement):
    is_dft = transform == "dft"
    matrix = torch.from_numpy((scipy.fft.rfft if is_dft else scipy.fft.dct)(np.eye(L), axis=0, norm="ortho"))
    counts = torch.tensor([1] + [2] * (L // 2 - 1) + [1])[:, None] if is_dft else 1

    def forward(z):
        return matrix @ z.to(matrix.dtype)

    def filtered(static, z, h_theta=0):
        return (
            (counts * matrix).mH @ ((forward(taps_of(static.filter)) + h_theta) * forward(z))
        ).real + static.skip * z

    def through(convs, z):
        for c in convs:
            z = c.norm(short(c.conv, z, centred=True))
        return z

    def conditioning(c, v):
        assert len(c.key_convs) == 2 - len(c.frequency_convs) == {"both": 1, "time": 2, "frequency": 0}[placement]
        key = forward(through(c.key_convs, v))
        if kind == "type1":
            h = key.abs() ** (2 if is_dft else 1)
        else:
            query = forward(through(c.query_convs, v))
            h = key.conj() * query / query.abs() * SIGMAS[sigma](query.abs())
        if not is_dft or placement == "time":
            return through(c.frequency_convs, h)
        parts = through(c.frequency_convs, h if kind == "type1" else torch.stack([h.real, h.imag], -1).flatten(2))
        return parts[..., ::2] + 1j * parts[..., 1::2]

    def equations(m, x):
        h_theta = 0 if kind == "none" else conditioning(m.conditioning, m.in_proj(x)[..., 2 * D :])
        g_out, g_in, v = short(m.short_conv, m.in_proj(x)).chunk(3, -1)
        return m.out_proj(g_out * filtered(m.static, g_in * v, h_theta) + filtered(m.residual, x))

    options = {"conditioning": kind, "transform": transform, "sigma": sigma, "placement": placement}
    check(Orchid(D, SEQ_LEN, residual=True, **options), equations)


@pytest.mark.parametrize("kind", ["type1", "type2"])
@pytest.mark.parametrize(("transform", "padding"), [("dft", "circular"), ("dft", "zeros"), ("dct", "circular")])
def test_orchids_kernel_is_shift_invariant_only_with_the_dft_and_circular_padding(kind, transform, padding):
    mixer = Orchid(D, conditioning=kind, transform=transform, conditioning_padding=padding).double()
    x = randn(2, L, D)
    response, shifted = (mixer.realize(z).branches["main"][0].weights for z in (x, x.roll(5, 1)))
    change = (response - shifted).norm() / response.norm()
    assert change < 1e-10 if (transform, padding) == ("dft", "circular") else change > 1e-3


@pytest.mark.parametrize("gate", ["vector", "scalar", "s6", "static", "none"])
@pytest.mark.parametrize("causal", [True, False])
def test_gla_against_flash_linear_attention(gate, causal):
    from fla.ops.gla.naive import naive_recurrent_gla

    def log_decay(decay, x):
        if gate == "none":
            return torch.zeros(2, L, 2, 3)
        logits = (decay.logits.expand(2, L, -1) if gate == "static" else decay.up(decay.down(x))).view(2, L, 2, -1)
        if gate == "s6":
            return -torch.tensor([1, 2, 3]) / 4 * F.softplus(logits)
        return (logits.sigmoid() ** (1 / 16)).log().expand(2, L, 2, 3)

    def equations(m, x):
        q, k, v = (s.view(2, L, 2, -1) for s in short(m.short_conv, m.in_proj(x)).split([6, 6, D], -1))
        streams = q, k, v, log_decay(m.decay, x)
        o = naive_recurrent_gla(*streams)[0]
        if not causal:
            o = o + naive_recurrent_gla(*(s.flip(1) for s in streams))[0].flip(1)
            o = o - (q * k).sum(-1, keepdim=True) / math.sqrt(3) * v
        return m.out_proj(m.norm(o).flatten(2) * F.silu(m.out_gate(x)))

    check(GLA(D, causal=causal, heads=2, state_size=3, gate=gate, s6_alpha=4, short_conv=3), equations, 1e-4)


@pytest.mark.parametrize("peer", ["transformers", "mambapy"])
def test_mamba_against_its_peers_with_their_weights(peer):
    if peer == "transformers":
        from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

        theirs = MambaMixer(MambaConfig(hidden_size=24, num_hidden_layers=1), layer_idx=0)
    else:
        from mambapy.mamba import MambaBlock, MambaConfig

        theirs = MambaBlock(MambaConfig(d_model=24, n_layers=1))
    torch.nn.init.normal_(theirs.dt_proj.bias)  # at the usual small steps, the skip term would drown the state
    ours, x = Mamba(24), torch.randn(2, 37, 24, requires_grad=True)
    ours.load_state_dict(theirs.state_dict())
    same_order = [theirs.get_parameter(name) for name, _ in ours.named_parameters()]
    assert_near_with_grads(ours(x), theirs(x), [x, *ours.parameters()], [x, *same_order], 1e-4)


def test_mamba_starts_as_published():
    mixer = Mamba(64)
    assert_near(mixer.A_log.exp(), torch.arange(1.0, 17).expand(128, 16), 1e-6)
    steps = F.softplus(mixer.dt_proj.bias)
    assert 1e-3 <= steps.min() < 2e-3
    assert 5e-2 < steps.max() <= 1e-1


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 4])
def test_attention(causal, window):
    def equations(m, x):
        q, k, v = (s.view(2, L, 2, 4) for s in short(m.short_conv, m.in_proj(x)).chunk(3, -1))
        q, k = (torch.complex(s[..., :2], s[..., 2:]) for s in (q, k))
        turn = torch.exp(1j * LAG[..., None] * torch.tensor([1, 1e-2], dtype=torch.float64))
        scores = torch.einsum("bihp,bjhp,ijp->bhij", q, k.conj(), turn).real / 2
        hidden = (LAG.abs() >= (window or L)) | ((LAG < 0) & causal)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return m.out_proj(torch.einsum("bhij,bjhp->bihp", weights, v).flatten(2))

    check(Attention(D, causal=causal, heads=2, window=window, short_conv=3), equations)


@pytest.mark.parametrize("groups", [1, 2])
def test_mamba2_against_transformers_with_its_weights(groups):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"hidden_size": 24, "num_heads": 4, "head_dim": 12, "state_size": 5, "n_groups": groups, "chunk_size": 16}
    theirs = Mamba2Mixer(Mamba2Config(**sizes, num_hidden_layers=1), layer_idx=0)
    for parameter in (theirs.dt_bias, theirs.A_log, theirs.D, theirs.norm.weight):
        torch.nn.init.normal_(parameter)
    ours, x = Mamba2(24, groups=groups, state_size=5), torch.randn(2, 37, 24, requires_grad=True)
    ours.load_state_dict(theirs.state_dict())
    same_order = [theirs.get_parameter(name) for name, _ in ours.named_parameters()]
    assert_near_with_grads(ours(x), theirs(x), [x, *ours.parameters()], [x, *same_order], 1e-4)


@pytest.mark.parametrize("causal", [True, False])
def test_retnet(causal):
    def equations(m, x):
        q, k, v = (s.view(2, L, 2, 4) for s in m.in_proj(x).chunk(3, -1))
        q, k = (torch.complex(s[..., :2], s[..., 2:]) for s in (q, k))
        turn = torch.exp(1j * LAG[..., None] * torch.tensor([1, 1e-2], dtype=torch.float64))
        decay = torch.tensor([31 / 32, 63 / 64], dtype=torch.float64)[:, None, None] ** LAG.abs()
        weights = torch.einsum("bihp,bjhp,ijp->bhij", q, k.conj(), turn).real / 2 * decay * ((LAG >= 0) | (not causal))
        return m.out_proj(m.norm(torch.einsum("bhij,bjhp->bihp", weights, v)).flatten(2) * F.silu(m.out_gate(x)))

    check(create_mixer("retnet", dim=D, heads=2, causal=causal), equations)


@pytest.mark.parametrize("causal", [True, False])
def test_s4d_against_its_recurrence(causal, monkeypatch):
    monkeypatch.setattr("zoo.ops.fftconv.modes.BLOCK", 5)

    def equations(m, x):
        poles = -m.log_damping.exp() + 1j * m.frequency
        turn, readers = torch.exp(m.log_step.exp()[:, None] * poles), torch.view_as_complex(m.C)

        def scan(u, reader):
            states = [0]
            for u_t in u.unbind(1):
                states.append(turn * states[-1] + (turn - 1) / poles * u_t[..., None])
            return 2 * (reader * torch.stack(states[1:], 1)).sum(-1).real

        u = short(m.short_conv, x)
        y = scan(u, readers[0]) + m.D * u
        if not causal:
            y = y + F.pad(scan(u.flip(1), readers[1]).flip(1)[:, 1:], (0, 0, 0, 1))
        return F.glu(m.out_proj(F.gelu(y)))

    check(S4D(D, causal=causal, state_size=6, short_conv=3), equations)


@pytest.mark.parametrize("causal", [True, False])
def test_ckconv(causal):
    def equations(m, x):
        return m.out_proj(F.gelu(long_conv(m.conv, short(m.short_conv, x), rates=(0, 0))))

    check(CKConv(D, SEQ_LEN, causal=causal, short_conv=3), equations)


def softmax_like(kernel, causal):
    def equations(m, x):
        q, k, v = (s.view(2, L, 2, 4).transpose(1, 2) for s in m.in_proj(x).chunk(3, -1))
        weights = kernel(m, q / 4**0.25, k / 4**0.25) * ((LAG >= 0) | (not causal))
        return m.out_proj((weights / weights.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2))

    return equations


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("floor", [0, 0.01])
def test_performer(causal, floor):
    def kernel(m, q, k):
        q, k = (torch.exp(z @ m.directions.T - z.square().sum(-1, keepdim=True) / 2) for z in (q, k))
        return q @ (k + floor).mT

    check(Performer(D, causal=causal, heads=2, state_size=7, feature_floor=floor), softmax_like(kernel, causal))


def test_performer_nears_softmax_attention_with_many_features():
    mixer, x = Performer(D, heads=2, state_size=4096).double(), randn(2, L, D)
    softmax, uniform = (softmax_like(lambda m, q, k, t=t: torch.exp(t * q @ k.mT), True)(mixer, x) for t in (1, 0))
    assert (mixer(x) - softmax).norm() < 0.2 * (uniform - softmax).norm()


def test_causal_orchid_by_its_equations():
    mixer, x = create_mixer("causal_orchid", dim=D, seq_len=16, min_prefix=3).double(), randn(1, 14, D)
    streams = mixer.in_proj(x)
    g_out, g_in, v = F.conv1d(F.pad(streams.mT, (2, 0)), mixer.short_conv.weight, mixer.short_conv.bias, groups=3 * D)[
        0
    ].chunk(3)
    (in_time,), (in_frequency,) = mixer.conditioning.key_convs, mixer.conditioning.frequency_convs

    def normed(layer, signal):
        return layer.norm(F.conv1d(signal.T, layer.conv.weight, layer.conv.bias, padding=1, groups=D).T)

    rows = []
    for t in range(14):
        taps = mixer.static.past(t + 1) + F.pad(mixer.static.skip[:, None], (0, t))
        if n := max((n for n in (3, 6, 12) if n <= t), default=0):
            spectrum = scipy.fft.dct(normed(in_time, streams[0, :n, -D:]).detach().numpy(), axis=0, norm="ortho")
            H, k = normed(in_frequency, torch.tensor(spectrum).abs()), torch.arange(n).double()
            h = (H.T * (1 + k.sign())) @ torch.cos(torch.pi * k[:, None] * k / n) / (2 * n)
            taps = taps + F.pad(h, (0, t + 1 - n))
        rows.append(g_out[:, t] * (taps.flip(1) * (g_in * v)[:, : t + 1]).sum(1))
    assert_near(mixer(x)[0], mixer.out_proj(torch.stack(rows)))


def test_the_gradient_of_performers_matrix():
    mixer, x = Performer(D, heads=2, state_size=3).double(), randn(1, 4, D, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: mixer.realize(x).branches["main"][0].dense(), x, fast_mode=True)


@pytest.mark.parametrize("gate", ["scalar", "vector", "none"])
@pytest.mark.parametrize("allow_neg_eigval", [False, True])
def test_gated_deltanet_against_flash_linear_attention(gate, allow_neg_eigval):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.kda.naive import naive_recurrent_kda

    mixer = create_mixer("gated_deltanet", dim=D, heads=2, state_size=3, gate=gate, allow_neg_eigval=allow_neg_eigval)
    conv, x = mixer.short_conv, torch.randn(2, 70, D)
    streams = F.silu(F.conv1d(F.pad(mixer.in_proj(x).mT, (3, 0)), conv.weight, conv.bias, groups=conv.groups)).mT
    q, k, v = (stream.unflatten(-1, (2, -1)) for stream in streams.split([6, 6, D], -1))
    q, k = (z / (z.square().sum(-1, keepdim=True) + 1e-6).sqrt() for z in (q, k))
    g, beta = torch.zeros(2, 70, 2, 1), mixer.beta_proj(x).sigmoid() * (2 if allow_neg_eigval else 1)
    if gate != "none":
        g = -mixer.A_log.exp()[:, None] * F.softplus(mixer.decay_proj(x) + mixer.dt_bias).unflatten(-1, (2, -1))
    if gate == "vector":
        o, _ = naive_recurrent_kda(q, k, v, g.clamp(min=-4), beta)
    else:
        o, _ = naive_recurrent_gated_delta_rule(q, k, v, beta, g[..., 0])
    assert_near(mixer(x), mixer.out_proj(mixer.norm(o).flatten(2) * F.silu(mixer.out_gate(x))), 1e-4)


def mamba3_by_steps(mixer, x):
    """Keep the state in complex numbers and turn it at each step, where the mixer turns its keys and queries."""
    heads, size, pairs = mixer.heads, mixer.state_size, mixer.state_size // 4
    z, streams, delta, a, mix, theta = mixer.in_proj(x).split([2 * D, 2 * D + 2 * size, heads, heads, heads, pairs], -1)
    v, B, C = (short(mixer.short_conv, streams) if mixer.short_conv else streams).split([2 * D, size, size], -1)

    def features(raw, norm, bias):
        real = (raw / (raw.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight)[:, :, None] + bias[:, 0]
        return torch.cat([real[..., : 2 * pairs : 2] + 1j * real[..., 1 : 2 * pairs : 2], real[..., 2 * pairs :]], -1)

    k, q = features(B, mixer.B_norm, mixer.B_bias), features(C, mixer.C_norm, mixer.C_bias)
    v, delta, mix = v.unflatten(-1, (heads, -1)), F.softplus(delta + mixer.dt_bias)[..., None], mix.sigmoid()[..., None]
    speed = F.pad(math.pi * theta.tanh(), (0, size - 2 * pairs))[:, :, None]
    transition = torch.exp(-delta * (F.softplus(a).clamp(min=1e-4)[..., None] + 1j * speed))
    state, previous, outputs = 0, 0, []
    for t in range(L):
        new, step, share = k[:, t, ..., None] * v[:, t, :, None], delta[:, t, ..., None], mix[:, t, ..., None]
        state = transition[:, t, ..., None] * (state + (1 - share) * step * previous) + share * step * new
        previous = new
        outputs.append((q[:, t, ..., None].conj() * state).sum(-2).real + mixer.D[:, None] * v[:, t])
    return mixer.out_proj(torch.stack(outputs, 1).flatten(2) * F.silu(z))


@pytest.mark.parametrize("options", [{"state_size": 8}, {"state_size": 7, "heads": 2, "short_conv": 3}], ids=str)
def test_mamba3(options):
    mixer = create_mixer("mamba3", dim=D, **options)
    torch.nn.init.normal_(mixer.dt_bias)  # steps with which the angles pass a whole turn
    check(mixer, mamba3_by_steps)


def liquid_s4_by_steps(mixer, u, *, whole=False):
    """Run `s = (Ā + B̄ u) s + B̄ u`. Unless `whole`, `B̄ u` scales only what the last position wrote, up to the degree."""
    poles = -mixer.log_damping.exp() + 1j * mixer.frequency
    A = torch.exp(mixer.log_step.exp()[:, None] * poles)
    B, C = (weights[..., 0] + 1j * weights[..., 1] for weights in (mixer.B, mixer.C))
    state, terms, outputs = 0, [], []
    for t in range(L):
        drive = B * (A - 1) / poles * u[:, t, :, None]
        terms = [drive, *(drive * term for term in terms)][: mixer.degree]
        state = (A + drive) * state + drive if whole else A * state + sum(terms)
        outputs.append(2 * (C * state).sum(-1).real + mixer.D * u[:, t])
    return F.glu(mixer.out_proj(F.gelu(torch.stack(outputs, 1))))


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_liquid_s4(degree):
    mixer = create_mixer("liquid_s4", dim=D, state_size=6, degree=degree, short_conv=3)
    check(mixer, lambda mixer, x: liquid_s4_by_steps(mixer, short(mixer.short_conv, x)))


def test_liquid_s4_is_the_whole_recurrence_where_only_two_neighbours_have_a_product():
    mixer = create_mixer("liquid_s4", dim=D, state_size=6).double()
    x = F.pad(5 * randn(2, 2, D), (0, 0, 3, L - 5))
    whole = liquid_s4_by_steps(mixer, x, whole=True)
    assert_near(mixer(x), whole)
    mixer.degree = 1
    assert (mixer(x) - whole).norm() > 1e-3 * whole.norm()


def test_a_period_multiplies_every_other_filter_by_a_cosine():
    plain, periodic = (
        create_mixer("orchid", dim=4, seq_len=16, filter_period=period).static.filter for period in (None, 3)
    )
    periodic.load_state_dict(plain.state_dict())
    assert_near(periodic(6), plain(6) * torch.tensor([[1, -2, 1] * 2, [1] * 6] * 2), 1e-6)
