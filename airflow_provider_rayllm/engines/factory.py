"""Chooses the engine for a job."""

from airflow_provider_rayllm.engines.protocol import Engine, EngineSetup


def create_engine(setup: EngineSetup) -> Engine:
    if setup.settings.endpoint:
        from airflow_provider_rayllm.engines.endpoint.engine import EndpointEngine

        return EndpointEngine(setup)
    if setup.encoder:
        from airflow_provider_rayllm.engines.encoder.engine import EncoderEngine

        return EncoderEngine(setup, setup.encoder)
    if setup.needs.speech:
        from airflow_provider_rayllm.engines.vllm.speech import SpeechEngine

        return SpeechEngine(setup)
    from airflow_provider_rayllm.engines.vllm.engine import VLLMEngine

    return VLLMEngine(setup)
