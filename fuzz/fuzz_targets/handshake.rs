//! A handshake whose messages are changed on their way. It must succeed if and only if none was.

#![no_main]

use ringway_protocol::handshake::{
    Answering, Caller, Credentials, Dialing, Purpose, Verdict, could_begin_hello,
};

const CALLER: Caller = Caller { rank: 7, purpose: Purpose::Control };

libfuzzer_sys::fuzz_target!(|noise: &[u8]| {
    could_begin_hello(noise);
    let (mut noise, mut changed) = (noise.iter(), false);
    let outcome = shake(|message| {
        for (byte, flips) in message.iter_mut().zip(&mut noise) {
            *byte ^= flips;
            changed |= *flips != 0;
        }
    });
    assert_eq!(outcome.is_ok(), !changed, "{outcome:?}");
});

fn shake(mut wire: impl FnMut(&mut [u8])) -> Result<(), String> {
    let credentials = Credentials::new(b"secret", b"job");
    let (mut dialing, mut hello) = Dialing::start(&credentials, CALLER, 2, [1; 16]);
    wire(&mut hello);
    let (answering, mut challenge) = Answering::start(&credentials, 2, [2; 16], &hello);
    wire(&mut challenge);
    let mut proof = dialing.handle_challenge(&challenge).map_err(|refusal| refusal.to_string())?;
    wire(&mut proof);
    let answering = answering.map_err(|refusal| refusal.to_string())?;
    let mut verdict = answering.handle_proof(&proof).map_or(Answering::DENIAL, |caller| {
        assert_eq!(caller, CALLER);
        answering.verdict(Verdict::Accepted)
    });
    wire(&mut verdict);
    assert_eq!(dialing.handle_verdict(&verdict).map_err(|refusal| refusal.to_string())?, Verdict::Accepted);
    Ok(())
}
