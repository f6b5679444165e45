import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from opserve_service.tasks.audio import RATE, log_mel

pytestmark = pytest.mark.model


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("count", [0, 1, 150, 5 * RATE + 77, 30 * RATE - 100, 30 * RATE])
@pytest.mark.parametrize("noise", [0.3, 0.001])
def test_log_mel_is_that_of_transformers(bins, count, noise):
    time = np.arange(count) / RATE
    sweep = 0.3 * np.sin(2 * np.pi * 130 * time**2) * (time % 2 < 1.5)
    samples = (sweep + noise * np.random.default_rng(0).standard_normal(count)).astype(np.float32)
    extractor, features = WhisperFeatureExtractor(feature_size=bins), log_mel(samples, bins)
    assert features.dtype == np.float32
    in_float64 = extractor._np_extract_fbank_features(np.pad(samples, (0, 30 * RATE - count))[None], "cpu")
    np.testing.assert_allclose(features, in_float64[0], rtol=0, atol=1e-5)
    if noise > 0.01:  # with PyTorch it works in float32, and is itself 2e-4 off at 70 dB under a pure tone
        np.testing.assert_allclose(features, extractor(samples, sampling_rate=RATE).input_features[0], 0, 1e-4)
