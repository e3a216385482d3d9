//! Choosing the next token from a model's logits.

use flatshard_kernels::{Result, ensure};

/// Temperature, then top-k, then top-p, then min-p: the order of Transformers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sampler {
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f64,
    /// A token must be at least this share as likely as the likeliest.
    pub min_p: f64,
}

impl Sampler {
    /// The token that a number drawn evenly from 0 up to 1 stands for.
    pub fn choose(&self, logits: &[f32], draw: f64) -> Result<u32> {
        let usable = logits.iter().all(|&logit| logit < f32::INFINITY) && logits.iter().any(|logit| logit.is_finite());
        ensure!(usable, "the model's output is not finite; its training diverged, or it needs --precision fp32");
        let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let mut tokens: Vec<usize> = (0..logits.len()).collect();
        let keep = if self.temperature == 0.0 { 1 } else { self.top_k };
        if (1..tokens.len()).contains(&keep) {
            tokens.select_nth_unstable_by(keep, likelier);
            tokens.truncate(keep);
        }
        tokens.sort_unstable_by(likelier);
        if tokens.len() == 1 {
            return Ok(tokens[0] as u32);
        }
        let best = f64::from(logits[tokens[0]]);
        let mut sum = 0.0;
        let mut add = |&token: &usize| {
            sum += ((f64::from(logits[token]) - best) / self.temperature).exp();
            sum
        };
        let sums: Vec<f64> = tokens.iter().map(&mut add).collect();
        let last = sums.partition_point(|&so_far| so_far < self.top_p * sum).min(sums.len() - 1);
        let least = best + self.temperature * self.min_p.ln();
        let last = last.min(tokens.partition_point(|&token| f64::from(logits[token]) >= least).saturating_sub(1));
        Ok(tokens[sums[..last].partition_point(|&so_far| so_far <= draw * sums[last])] as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::Sampler;

    /// How often each token comes up in 1,000 evenly spread draws, when their probabilities are 0.1, 0.4, 0, 0.2 and 0.3.
    fn counts(temperature: f64, top_k: usize, top_p: f64) -> [u32; 5] {
        counts_of(Sampler { temperature, top_k, top_p, min_p: 0.0 })
    }

    fn counts_of(sampler: Sampler) -> [u32; 5] {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 5];
        for draw in (0..1000).map(|index| (f64::from(index) + 0.5) / 1000.0) {
            counts[sampler.choose(&logits, draw).unwrap() as usize] += 1;
        }
        counts
    }

    #[test]
    fn tokens_come_up_as_often_as_their_probability_says() {
        assert_eq!(counts(1.0, 0, 1.0), [100, 400, 0, 200, 300]);
        assert_eq!(counts(0.0, 0, 1.0), [0, 1000, 0, 0, 0]);
        // The squares of the probabilities: 1, 16, 4 and 9 of 30.
        assert_eq!(counts(0.5, 99, 1.0), [33, 533, 0, 134, 300]);
        assert_eq!(counts(1.0, 2, 1.0), [0, 571, 0, 0, 429]);
        assert_eq!(counts(1.0, 0, 0.75), [0, 444, 0, 222, 334]);
        assert_eq!(counts(1.0, 0, 0.01), [0, 1000, 0, 0, 0]);
        assert_eq!(counts_of(Sampler { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.6 }), [0, 571, 0, 0, 429]);
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(Sampler { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 }.choose(&[0.0, bad], 0.5).is_err());
        }
    }
}
