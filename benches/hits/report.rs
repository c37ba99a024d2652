//! Prints two Markdown tables: every figure as it comes, then levee's ratios beside its targets.

use std::time::Duration;

use crate::{
    rows::Row,
    support::{Result, grouped, process::CpuTime, proxy::Contender, wrk::Figures},
};

pub struct Report {
    seconds: u32,
    summary: Vec<String>,
    misses: usize,
}

impl Report {
    pub fn begin(seconds: u32) -> Self {
        println!(
            "| Row | Proxy | Requests per CPU-second | Spread | User µs | Kernel µs \
             | Requests a second | p99, ms | Bytes |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
        );
        Self {
            seconds,
            summary: Vec::new(),
            misses: 0,
        }
    }

    pub fn add(&mut self, row: &Row, results: Result<Vec<Samples>>) {
        let results = match results {
            Ok(results) => results,
            Err(error) => {
                self.misses += 1;
                return self
                    .summary
                    .push(format!("| {} | | | BROKEN: {error} |", row.about));
            }
        };
        for samples in &results {
            println!("| {} | {} |", row.name, samples.cells(self.seconds));
        }
        let (levee, peers): (Vec<_>, Vec<_>) =
            (results.iter()).partition(|it| it.contender == Contender::Levee);
        if let [levee] = levee[..] {
            let cells = match row.driver.has_fixed_rate() {
                true => self.judge_latency(levee, &peers),
                false => self.judge_rate(row, levee, &peers),
            };
            self.summary
                .push(format!("| {} | {} |", row.about, cells.join(" | ")));
        }
    }

    pub fn finish(self) -> Result {
        println!("\n| Workload | levee | Against | Must reach |\n|---|--:|---|---|");
        println!("{}", self.summary.join("\n"));
        match self.misses {
            0 => Ok(()),
            misses => Err(format!("targets missed: {misses}").into()),
        }
    }

    fn judge_rate(&mut self, row: &Row, levee: &Samples, peers: &[&Samples]) -> [String; 3] {
        let ratio = |peer: &&Samples| format!("{:.2}x {}", levee.against(peer), peer.contender);
        let against: Vec<_> = peers.iter().map(ratio).collect();
        let targets = row.must_reach.iter().filter_map(|&(times, contender)| {
            let peer = peers.iter().find(|it| it.contender == contender)?;
            let verdict = self.verdict(levee.against(peer) >= times);
            Some(format!("{times}x {contender}: {verdict}"))
        });
        let targets = targets.collect::<Vec<_>>().join("; ");
        [grouped(levee.rate() as u64), against.join(", "), targets]
    }

    fn judge_latency(&mut self, levee: &Samples, peers: &[&Samples]) -> [String; 3] {
        let p99 = |peer: &&Samples| format!("{} {:.2} ms", peer.contender, peer.p99_ms());
        let best = peers.iter().map(|it| it.p99_ms()).reduce(f64::min);
        let target = best.map(|best| self.verdict(levee.p99_ms() <= best));
        [
            format!("{:.2} ms", levee.p99_ms()),
            peers.iter().map(p99).collect::<Vec<_>>().join(", "),
            target.map_or_else(String::new, |verdict| format!("the best peer's: {verdict}")),
        ]
    }

    fn verdict(&mut self, met: bool) -> &'static str {
        self.misses += usize::from(!met);
        if met { "ok" } else { "MISS" }
    }
}

/// One contender's runs of one row.
pub struct Samples {
    pub contender: Contender,
    runs: Vec<Sample>,
}

impl Samples {
    pub fn of(contender: Contender) -> Self {
        Self {
            contender,
            runs: Vec::new(),
        }
    }

    pub fn push(&mut self, run: Sample) {
        self.runs.push(run);
    }

    fn cells(&self, seconds: u32) -> String {
        let rates = sorted(self.runs.iter().map(Sample::per_cpu_second));
        format!(
            "{} | {} | {:.0}% | {:.2} | {:.2} | {} | {:.2} | {}",
            self.contender,
            grouped(self.rate() as u64),
            (rates[rates.len() - 1] - rates[0]) / self.rate() * 100.0,
            self.median(|it| it.micros_each(it.cpu.user)),
            self.median(|it| it.micros_each(it.cpu.kernel)),
            grouped(self.median(|it| it.figures.requests as f64) as u64 / u64::from(seconds)),
            self.p99_ms(),
            grouped(self.median(|it| (it.figures.bytes / it.figures.requests) as f64) as u64),
        )
    }

    fn rate(&self) -> f64 {
        self.median(Sample::per_cpu_second)
    }

    fn against(&self, peer: &Self) -> f64 {
        let rounds = self.runs.iter().zip(&peer.runs);
        let ratios = rounds.map(|(ours, theirs)| ours.per_cpu_second() / theirs.per_cpu_second());
        middle(&sorted(ratios))
    }

    fn p99_ms(&self) -> f64 {
        self.median(|it| it.figures.p99_us as f64) / 1e3
    }

    fn median(&self, figure: impl Fn(&Sample) -> f64) -> f64 {
        middle(&sorted(self.runs.iter().map(figure)))
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn middle(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

pub struct Sample {
    pub figures: Figures,
    pub cpu: CpuTime,
}

impl Sample {
    fn per_cpu_second(&self) -> f64 {
        1e6 / self.micros_each(self.cpu.total())
    }

    fn micros_each(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1e6 / self.figures.requests as f64
    }
}
