//! Stages incidents against the real binary, and checks what the origin and the clients saw:
//! `cargo bench --bench shield`.

pub mod support;

use std::{
    fs,
    process::{Command, ExitCode},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use support::{
    Result,
    client::{Client, Crowd},
    incidents::{self, HOT_KEY_FETCH, MASS_FETCH, PREFIX, Stage, Traffic::Full, item},
    ms,
    origin::{Origin, Reply},
    process,
    proxy::{Contender::Levee, Recipe, levee_program},
    scorecard::{Scenario, Scorecard},
    whole_ms,
    wrk::{Figures, Keys, Load},
};

const INCIDENTS: &[Scenario] = &[
    ("stampede-success", |card| stampede(card, item())),
    ("stampede-failure", |card| {
        stampede(card, Reply::unavailable())
    }),
    ("hot-key-expiry", hot_key_expiry),
    ("outage", outage),
    ("mass-expiry", mass_expiry),
    ("no-store-bursts", no_store_bursts),
    ("early-refresh", early_refresh),
    ("warm-list", |card| warm_list(card, 10_000)),
    ("warm-list-tenfold", |card| warm_list(card, 100_000)),
    ("server-killed", server_killed),
];

fn main() -> ExitCode {
    Scorecard::main(INCIDENTS, || {
        support::prepare([])?;
        process::move_to_load_core()
    })
}

fn stampede(card: &mut Scorecard, reply: Reply) -> Result {
    let (tally, burst) = incidents::stampede(Levee, reply)?;
    let replied = tally.last_reply.ok_or("the origin never replied")?;

    card.exactly("origin calls", tally.calls, 1);
    let class = reply.status / 100;
    let alike = burst.count(|status| status / 100 == class);
    card.exactly(&format!("clients answered {class}xx"), alike, 1000);
    let lag = whole_ms(burst.ended - replied);
    card.at_most("origin's reply to last waiter, ms", lag, 25);
    Ok(())
}

fn hot_key_expiry(card: &mut Scorecard) -> Result {
    let (tally, figures) = incidents::hot_key_expiry(Levee, Full)?;
    card.exactly("origin calls", tally.calls, 1);
    nobody_waited(card, &figures, HOT_KEY_FETCH);
    Ok(())
}

fn outage(card: &mut Scorecard) -> Result {
    let (tally, figures) = incidents::outage(Levee, Full)?;
    card.at_most("origin calls", tally.calls, 150);
    nobody_failed(card, &figures);
    card.note("slowest answer, ms", figures.slowest_us.div_ceil(1000));
    Ok(())
}

fn mass_expiry(card: &mut Scorecard) -> Result {
    let (tally, figures) = incidents::mass_expiry(Levee, Full, 12)?;
    card.exactly("refreshes", tally.calls, 1000);
    card.at_most("refreshes at once", tally.most_at_once, 64);
    nobody_waited(card, &figures, MASS_FETCH);
    Ok(())
}

/// Only the first time do clients wait for a leader before making their own calls.
fn no_store_bursts(card: &mut Scorecard) -> Result {
    let limits = [("first", 450), ("second", 250)];
    for ((tally, burst), (which, limit)) in incidents::uncacheable_bursts(Levee)?.iter().zip(limits)
    {
        let took = whole_ms(burst.ended - burst.began);
        card.at_most(&format!("{which} burst, ms"), took, limit);
        card.exactly("  origin calls", tally.calls, 50);
        card.exactly("  clients answered 200", burst.count(|it| it == 200), 50);
    }
    Ok(())
}

/// One key is read 300 times a second for 20 lifetimes with no stale window, and another once.
fn early_refresh(card: &mut Scorecard) -> Result {
    let recipe = incidents::recipe(Levee, 3, "stale_while_revalidate = '0s'");
    let Stage { origin, proxy } = Stage::new(recipe, 3, item())?;
    let calls_for_once = Arc::new(AtomicU64::new(0));
    let counter = calls_for_once.clone();
    origin.rescript(move |request| {
        counter.fetch_add(request.path.ends_with("once").into(), Relaxed);
        item().after(ms(20))
    });
    let (mut client, hot) = (Client::connect(proxy.address)?, format!("{PREFIX}hot"));
    client.get(&format!("{PREFIX}once"), &[])?;
    client.get(&hot, &[])?;
    origin.take_tally();

    let (began, mut misses) = (Instant::now(), 0);
    for read in 0..300 * 60 {
        thread::sleep((ms(1000) * read / 300).saturating_sub(began.elapsed()));
        misses += u64::from(!client.get(&hot, &[])?.head.contains("levee; hit"));
    }
    card.exactly("misses in 18,000 reads", misses, 0);
    card.at_most(
        "origin calls in 20 lifetimes",
        origin.take_tally().calls,
        26,
    );
    card.exactly(
        "calls for the key read once",
        calls_for_once.load(Relaxed),
        1,
    );
    Ok(())
}

/// `levee warm` is given URLs that take 10 ms each.
fn warm_list(card: &mut Scorecard, urls: u64) -> Result {
    let recipe = incidents::recipe(Levee, 600, "");
    let Stage { origin, proxy } = Stage::new(recipe, 600, item().after(ms(10)))?;
    let paths: Vec<_> = (0..urls).map(|id| format!("{PREFIX}{id}")).collect();
    let list = proxy.dir.join("urls");
    fs::write(&list, paths.join("\n"))?;
    origin.take_tally();
    for (which, calls) in [("cold", urls), ("already warm", 0)] {
        let (mut warm, began) = (Command::new(levee_program()), Instant::now());
        warm.arg("warm").arg(&list).arg("--config");
        process::output(warm.arg(proxy.dir.join("config")))?;
        card.note(&format!("{which}, ms"), whole_ms(began.elapsed()));
        let tally = origin.take_tally();
        card.exactly("  origin calls", tally.calls, calls);
        card.at_most("  calls at once", tally.most_at_once, 64);
    }
    Crowd::connect(proxy.address, 64)?.fill(&paths, &[])?;
    card.exactly("origin calls for clients", origin.take_tally().calls, 0);
    Ok(())
}

/// One of three servers dies, with requests in flight, under a full load of uncached GETs.
fn server_killed(card: &mut Scorecard) -> Result {
    let server = || Origin::start(|_| item().after(ms(2)));
    let servers = [server()?, server()?, server()?];
    let urls = servers
        .each_ref()
        .map(|it| format!("http://{}", it.address));
    let settings =
        format!("[origin.trio]\nurl = {urls:?}\n[defaults]\norigin = \"trio\"\ncache = false");
    let [doomed, survivors @ ..] = &servers;
    let proxy = Recipe::levee(&settings).start(doomed)?;

    let figures = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(ms(1500));
            doomed.kill();
        });
        Load::on(Keys::Unique).run(&proxy, PREFIX, 4)
    })?;
    nobody_failed(card, &figures);
    card.at_least("calls to the killed server", doomed.take_tally().calls, 100);
    for survivor in survivors {
        card.note("calls to a survivor", survivor.take_tally().calls);
    }
    card.note("slowest answer, ms", figures.slowest_us.div_ceil(1000));
    Ok(())
}

/// The first client to wait for a fetch would wait for the whole of it.
fn nobody_waited(card: &mut Scorecard, figures: &Figures, fetch: Duration) {
    nobody_failed(card, figures);
    let slowest = figures.slowest_us.div_ceil(1000);
    card.at_most("slowest answer, ms", slowest, whole_ms(fetch / 2));
}

fn nobody_failed(card: &mut Scorecard, figures: &Figures) {
    card.note("requests", figures.requests);
    card.exactly("client errors", figures.errors, 0);
}
