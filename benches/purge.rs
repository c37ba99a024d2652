//! What purges and restarts cost the real binary: `cargo bench --bench purge`.

pub mod support;

use std::{
    net::SocketAddr,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use support::{
    Result,
    client::Client,
    median,
    origin::{Origin, Reply, json},
    process,
    proxy::{Proxy, Recipe, other_routes},
    scorecard::{Scenario, Scorecard},
    whole_ms,
    wrk::{Keys, Load},
};

const SCENARIOS: &[Scenario] = &[
    ("million-entries", |card| broad_purges(card, 1_000_000)),
    ("million-entries-tenfold", |card| {
        broad_purges(card, 10_000_000)
    }),
    ("steady-purges", steady_purges),
    ("purges-tenfold", tenfold_purges),
    ("restart", |card| restart(card, 100_000)),
    ("restart-tenfold", |card| restart(card, 1_000_000)),
    ("start-up", start_up),
];

const HITS: Load = Load::on(Keys::Uniform(10_000));

fn main() -> ExitCode {
    Scorecard::main(SCENARIOS, || {
        support::prepare([])?;
        process::move_to_load_core()
    })
}

/// Each purge names every entry, and is in the journal before it is acknowledged.
fn broad_purges(card: &mut Scorecard, entries: u64) -> Result {
    let (origin, folder) = (origin(100)?, TempDir::new()?);
    let proxy = levee(&origin, Some(&folder))?;
    let mut admin = Client::connect(proxy.admin)?;
    for run in 0..entries / 15_000 {
        Load::on(Keys::Unique).run(&proxy, &format!("/items/{run}/"), 2)?;
        if admin.metric("levee_cache_entries")? >= entries {
            break;
        }
    }
    card.at_least("entries", admin.metric("levee_cache_entries")?, entries);
    for (kind, order) in [
        ("tag", r#"{"tags": ["items"]}"#),
        ("prefix", r#"{"prefix": "/items/"}"#),
    ] {
        let mut client = Client::connect(proxy.address)?;
        client.get("/items/0/1", &[])?;
        origin.take_tally();
        let began = Instant::now();
        purge(&mut admin, order)?;
        let took = began.elapsed().as_micros() as u64;
        card.at_most(&format!("{kind} purge acknowledged, µs"), took, 10_000);
        client.get("/items/0/1", &[])?;
        card.exactly(
            "  origin calls for a purged key",
            origin.take_tally().calls,
            1,
        );
    }
    Ok(())
}

/// The purges name other things than the hits do, so that all that is lost is overhead. Runs with
/// and without them alternate at the end, when the ledger is as full as it gets.
fn steady_purges(card: &mut Scorecard) -> Result {
    const ROUNDS: usize = 5;

    let origin = origin(1024)?;
    let (calm, purged) = (levee(&origin, None)?, levee(&origin, None)?);
    HITS.prime(&calm, "/items/")?;
    HITS.prime(&purged, "/items/")?;
    origin.take_tally();

    let admin = purged.admin;
    let purger = thread::spawn(move || purge_steadily(admin, 1000, 95));
    thread::sleep(Duration::from_secs(68));
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (proxy, rates) in [&calm, &purged].into_iter().zip(&mut rates) {
            rates.push(HITS.efficiency(proxy, "/items/", 2)?);
        }
    }
    let (stamps, rate) = purger.join().map_err(|_| "the purger panicked")??;

    println!("  hits per CPU-second, without and with purges: {rates:?}");
    let [without, with] = rates.map(median);
    card.at_least("purges a second", rate, 990);
    card.exactly("origin calls", origin.take_tally().calls, 0);
    card.note("hits per CPU-second without purges", without);
    card.at_least("hits per CPU-second with them", with, without * 9 / 10);
    let peak = |seconds: &[u64]| seconds.iter().copied().max().unwrap_or(0);
    let (early, late) = stamps.split_at(75);
    card.note("most stamps in the first 75 s", peak(early));
    card.at_most(
        "most stamps in the next 20 s",
        peak(late),
        peak(early) * 21 / 20,
    );
    Ok(())
}

/// 10,000 purges a second of other things, until past the count of stamps that forces a sweep.
fn tenfold_purges(card: &mut Scorecard) -> Result {
    let origin = origin(1024)?;
    let proxy = levee(&origin, None)?;
    HITS.prime(&proxy, "/items/")?;
    origin.take_tally();

    let (stamps, rate) = purge_steadily(proxy.admin, 10_000, 25)?;
    card.at_least("purges a second", rate, 9900);
    card.note("most stamps", stamps.into_iter().max().unwrap_or(0));
    HITS.prime(&proxy, "/items/")?;
    card.exactly("unrelated entries lost", origin.take_tally().calls, 0);
    Ok(())
}

/// Sends `rate` distinct purges a second. Returns each second's stamp count, and the rate achieved.
fn purge_steadily(admin: SocketAddr, rate: u32, seconds: u32) -> Result<(Vec<u64>, u64)> {
    let (mut admin, began, mut stamps) = (Client::connect(admin)?, Instant::now(), Vec::new());
    for number in 1..=seconds * rate {
        let due = Duration::from_secs(number.into()) / rate;
        thread::sleep(due.saturating_sub(began.elapsed()));
        let order = match number % 3 {
            0 => format!(r#"{{"url": "/items/x{number}"}}"#),
            1 => format!(r#"{{"prefix": "/items/x{number}/"}}"#),
            _ => format!(r#"{{"tags": ["item-x{number}"]}}"#),
        };
        purge(&mut admin, &order)?;
        if number % rate == 0 {
            stamps.push(admin.metric("levee_purge_stamps")?);
        }
    }
    let achieved = f64::from(seconds * rate) / began.elapsed().as_secs_f64();
    Ok((stamps, achieved as u64))
}

fn restart(card: &mut Scorecard, count: u32) -> Result {
    let entries = Load::on(Keys::Uniform(count));
    let (origin, folder) = (origin(1024)?, TempDir::new()?);
    let mut proxy = levee(&origin, Some(&folder))?;
    entries.prime(&proxy, "/items/")?;
    card.exactly("entries of 1 KiB", origin.take_tally().calls, count.into());

    let began = Instant::now();
    proxy.stop()?;
    card.note("saving and exiting, ms", whole_ms(began.elapsed()));
    let began = Instant::now();
    proxy.start_again()?;
    card.at_most(
        "starting and loading, ms",
        whole_ms(began.elapsed()),
        u64::from(count) / 100,
    );
    entries.prime(&proxy, "/items/")?;
    card.exactly("origin calls afterwards", origin.take_tally().calls, 0);
    Ok(())
}

/// From starting the process to the first answer from the origin.
fn start_up(card: &mut Scorecard) -> Result {
    let origin = origin(1024)?;
    for (routes, limit) in [(1, 100), (1000, 250), (10_000, 2500)] {
        let (recipe, began) = (Recipe::levee(&other_routes(routes)), Instant::now());
        let _proxy = recipe.start(&origin)?;
        let took = whole_ms(began.elapsed());
        card.at_most(&format!("routes: {routes}, ms"), took, limit);
    }
    Ok(())
}

fn purge(admin: &mut Client, order: &str) -> Result {
    match admin.post("/purge", order)?.status {
        200 => Ok(()),
        status => Err(format!("{order} was answered {status}").into()),
    }
}

fn origin(length: usize) -> Result<Origin> {
    Origin::start(move |_| Reply::ok(json(length)).with("Surrogate-Key: items\r\n"))
}

fn levee(origin: &Origin, snapshot: Option<&TempDir>) -> Result<Proxy> {
    let snapshot = snapshot.map(|folder| format!("snapshot = {:?}", folder.path()));
    let settings = format!(
        r#"
[cache]
max_memory = "16GiB"
{}

[[route]]
path = "/items/{{*id}}"
ttl = "1h"
tags = ["item-{{id}}"]
"#,
        snapshot.unwrap_or_default()
    );
    Recipe::levee(&settings).start(origin)
}
